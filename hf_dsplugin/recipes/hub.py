"""A model's repository on the Hub: its files at one commit, and a pull request against that commit."""

from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from hf_dsplugin.recipes.files import read_text

TITLE = "Add how to run this model with hf_dsplugin"
_DESCRIPTION = "Written by `hf-dsplugin card`: a section of the model card, and the launch file that it describes."


class Repository:
    def __init__(self, name: str) -> None:
        self._name, self._api = name, HfApi()
        info = self._api.model_info(name)
        self._commit, self.files = info.sha, [file.rfilename for file in info.siblings or ()]

    def read(self, file: str, revision: str | None = None) -> str | None:
        try:
            return read_text(Path(hf_hub_download(self._name, file, revision=revision or self._commit)))
        except RemoteEntryNotFoundError:
            return None

    def open_proposal_of(self, texts: Mapping[str, str]) -> str | None:
        """The address of an open pull request that has these files already."""
        for request in self._api.get_repo_discussions(
            self._name, discussion_type="pull_request", discussion_status="open"
        ):
            if request.title == TITLE and all(self.read(file, request.git_reference) == texts[file] for file in texts):
                return request.url
        return None

    def propose(self, texts: Mapping[str, str]) -> str | None:
        """The new pull request's address. Its parent is the commit that was read, so it undoes no later change."""
        return self._api.create_commit(
            self._name,
            [CommitOperationAdd(file, text.encode()) for file, text in texts.items()],
            commit_message=TITLE,
            commit_description=_DESCRIPTION,
            parent_commit=self._commit,
            create_pr=True,
        ).pr_url
