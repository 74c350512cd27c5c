"""From flags, overrides and YAML groups to one frozen, checked config."""
