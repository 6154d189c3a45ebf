import sys

from crosstrain.cli import main

sys.exit(main())
