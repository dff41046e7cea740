"""One module a simulator. Each names its adapter `Adapter`."""
