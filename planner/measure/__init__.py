"""Check and time plans on real ranks, and measure the network between them."""
