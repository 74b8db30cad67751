"""`%tpu_fetch`: copies files from the hosts to this machine."""
