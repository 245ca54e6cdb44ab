"""One file per optimizer: its equations, an example, its rule and its class."""
