"""Lays a trial's params over the YAML, TOML or JSON file that a script's key `config` names."""
