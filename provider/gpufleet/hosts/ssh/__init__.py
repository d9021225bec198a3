"""SSH: connections, jump hosts, keys, known hosts and OpenSSH's configuration files."""
