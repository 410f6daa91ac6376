#!/usr/bin/env python
"""`probdet train`, under the name that Detectron2 users expect."""

import sys

from probdet.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
