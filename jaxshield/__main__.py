"""`python -m jaxshield`."""

from jaxshield.cli import main

raise SystemExit(main())
