"""Turn a jaxpr into a Graph, and into the instructions that run it. Start at `tracer`."""
