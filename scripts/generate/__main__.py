import shutil

from . import FOLDER, files

made = files()
shutil.rmtree(FOLDER, ignore_errors=True)
for name, text in made.items():
    path = FOLDER / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
print(f"wrote {len(made)} files to {FOLDER}")
