"""Sharded arrays, whatever their framework: their layouts, their statistics and their pieces."""
