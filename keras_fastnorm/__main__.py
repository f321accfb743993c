import sys

from keras_fastnorm.tools.cli.main import main

sys.exit(main())
