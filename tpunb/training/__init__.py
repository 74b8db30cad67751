"""What a training loop calls on the hosts, under a connection or under Ray Train."""
