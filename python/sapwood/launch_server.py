"""`python -m sapwood.launch_server` is `sapwood serve`."""

from sapwood.binary import main

if __name__ == "__main__":
    main("serve")
