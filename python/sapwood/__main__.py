"""`python -m sapwood` is the `sapwood` command."""

from sapwood.binary import main

main()
