"""Each module `NAME.py` declares the op `NAME`, as `OP`."""
