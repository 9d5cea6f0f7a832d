"""Where the bytes of each tensor lie, whatever the format, and how any region is read."""
