"""The program that one rank runs, and the lowering of plans to it. Nothing here moves a byte."""
