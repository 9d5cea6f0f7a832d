"""Write what torch.save writes, with no torch: a pickle of inert records, in a zip."""
