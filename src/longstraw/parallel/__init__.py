"""Several ranks: finding and watching each other, and dividing tokens and weights among them."""
