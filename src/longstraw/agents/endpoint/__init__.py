"""The OpenAI-compatible endpoint: its requests and replies, one episode's session, and the server."""
