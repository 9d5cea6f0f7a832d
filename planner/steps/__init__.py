"""Steps: the kinds, when each is valid, and the messages that it sends."""
