"""Records a loop's own variables as metrics, for `--track`."""
