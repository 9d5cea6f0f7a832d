"""How each JAX primitive may be cut, and how a rank runs it. `table` lists them all."""
