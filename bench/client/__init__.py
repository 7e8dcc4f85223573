"""Talking to a server: requests, their streams, and the users who send them."""
