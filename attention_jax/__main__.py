"""Makes `python -m attention_jax` the same as the `attention-jax` command."""

import sys

from attention_jax._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
