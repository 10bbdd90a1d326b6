"""What training and scoring share: checked data, sizes that fit, the guard and the terminal."""
