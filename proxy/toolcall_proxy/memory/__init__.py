"""Remembered turns and stored responses, and the stores that hold them."""
