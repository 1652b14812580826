"""The GPU's checks and measurements. `python -m bench.gpu --help` lists them."""
