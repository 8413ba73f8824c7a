"""Block formats, as definitions only: where a block's bits are, and what weights they stand for.

`format` says what each must define, `block` how bits are named and read, and `formats` has them all.
"""
