"""Operations that describe arrays where they are, or run Python on their shards."""
