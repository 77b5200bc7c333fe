"""config.toml and plugins.toml: finding, checking, trusting and merging them."""
