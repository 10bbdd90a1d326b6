"""One module for each kind of layer that keeps state. `docs/internals/layer-kinds.md` says how to add one."""
