"""What the commands share. No module here is a command."""
