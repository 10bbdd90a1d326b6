"""The client of vLLM servers: its requests and replies, one server, several of them, and trying them out."""
