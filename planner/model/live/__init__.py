"""Describe the tensors that running ranks hold as stored forms. No framework is imported.

held       what a rank reports of one tensor
sides      which of a side's tensors say how they are cut, and which need rules
naming     the logical names in which the two sides meet
tables     layouts for logical tensors, from the pieces that the ranks turn out to hold
source     what the ranks of a source have to give
target     what the ranks of a target need, checked against that
copies     what a source holds more than once, which its ranks compare
pairing    both together, as the ends of a model plan
shares     the same for a target that asks for any boxes it likes, as an engine's loader does
messages   all these values as JSON, for ranks that need not trust each other with a pickle
"""
