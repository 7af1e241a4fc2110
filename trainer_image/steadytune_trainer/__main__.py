from steadytune_trainer.cli import main

raise SystemExit(main())
