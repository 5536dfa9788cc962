"""The commands: arguments in, rich output out."""
