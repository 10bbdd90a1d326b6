"""One module for each kind of layer that keeps state. `docs/layer-kinds.md` says how to add one."""
