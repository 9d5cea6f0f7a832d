"""Take out what terminals and launchers put inside the lines of a tool's output.

What they put before a line can stay, since the readers look for their fields anywhere in it.
"""

import re

_ESCAPE = r"(?:\x1b|\^\[|\\(?:e|033|x1[bB]|u001[bB])|#033|[\u241b\ufffd])"
# nvidia-smi underlines its header even in a file, and a paste may lose the escape character.
_COLOURS = re.compile(rf"{_ESCAPE}(?:\[[0-9;?]{{0,40}}[A-Za-z]|\(B)|\[[0-9;]{{1,20}}m(?![a-z]+\])")
# Open MPI tags each write, and nccl-tests writes a row in three, so tags come inside lines too:
#   Thu May  7 10:39:20 2020[1,0]<stdout>:
_TIME = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) \w{3} [ 0-9]?[0-9] [0-9:]{8} [0-9]{4}"
_TAG = re.compile(rf"(?:{_TIME})?(?:\[[^\n\[\]]{{1,200}}\]){{0,3}}<std(?:out|err)>:")


def bare(text: str) -> str:
    """Return a text without colours, tags, no-break spaces, or the escapes of a JSON log."""
    text = text.replace("\xa0", " ").replace("\\n", "\n").replace("\\t", "\t")
    text = _COLOURS.sub("", text)
    return _TAG.sub("", text) if "<std" in text else text
