"""Training on several ranks: starting and watching them, and dividing tokens and weights among them."""
