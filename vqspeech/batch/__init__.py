"""Operations on files and directories: type detection, overwrite policy and batch conversion."""
