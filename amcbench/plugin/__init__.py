"""The plugin system: hooks, component types, recipes, references and the registry."""
