from ratelab.cli import main

raise SystemExit(main())
