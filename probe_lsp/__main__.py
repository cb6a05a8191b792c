import sys

from probe_lsp.cli.main import main

sys.exit(main())
