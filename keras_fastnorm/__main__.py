import sys

from keras_fastnorm.cli.main import main

sys.exit(main())
