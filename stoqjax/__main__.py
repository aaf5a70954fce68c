"""`python -m stoqjax` is the `stoqjax` command."""

import sys

from stoqjax.cli import main

sys.exit(main())
