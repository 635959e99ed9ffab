"""Rank processes that one caller starts, and that run the functions it sends them."""
