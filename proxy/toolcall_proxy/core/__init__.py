"""The values that the stages pass, and the reading of JSON and files into them."""
