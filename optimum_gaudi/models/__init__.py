"""One package per model. Each holds subclasses of the stock modules that replace only `forward`."""
