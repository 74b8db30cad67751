"""Operations on compiled programs: single collectives, the collectives of a call, and plans."""
