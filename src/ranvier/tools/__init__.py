"""What the commands do: each tool returns plain data, which `ranvier.cli` prints."""
