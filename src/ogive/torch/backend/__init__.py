"""The backend for `torch.compile`. docs/architecture.md says how its parts work together."""
