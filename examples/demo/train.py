"""Classifies handwritten digits. It runs on a CPU, and has three faults that only a GPU shows."""

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(nn.Module):
    def __init__(self, training_images: torch.Tensor) -> None:
        super().__init__()
        self.mean_image = training_images.mean(0)
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU())
        self.head = nn.Linear(32 * 6 * 6, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images - self.mean_image).flatten(1))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
train_x, test_x, train_y, test_y = train_test_split(images, torch.tensor(digits.target), random_state=0)
loader = DataLoader(TensorDataset(train_x, train_y), batch_size=32, shuffle=True)

model = Classifier(train_x).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _epoch in range(10):
    for batch, labels in loader:
        batch = batch.to(device)
        labels.to(device)
        loss = nn.functional.cross_entropy(model(batch), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

predictions = model(test_x.to(device)).argmax(1)
print(f"test accuracy: {accuracy_score(test_y, predictions):.1%}")
